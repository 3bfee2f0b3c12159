"use strict";

document.getElementById("copy").addEventListener("click", async ({ target }) => {
  const methods = document.getElementById("methods-text");
  getSelection().selectAllChildren(methods);
  try {
    await navigator.clipboard.writeText(methods.innerText);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Selected: copy it with the keyboard"; // a notebook's frame has no clipboard
  }
});

// In a notebook's frame, following "#section" would load the notebook's own address.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    if (location.protocol !== "about:") return;
    event.preventDefault();
    document.getElementById(link.getAttribute("href").slice(1)).scrollIntoView();
  });
}
