for (const maps of document.querySelectorAll(".maps")) {
  const menu = maps.querySelector("select");
  const showChosen = () => {
    for (const map of maps.querySelectorAll("[data-statistic]")) map.hidden = map.dataset.statistic !== menu.value;
  };
  menu.addEventListener("change", showChosen);
  addEventListener("pageshow", showChosen); // after the browser restores the menu's last value
}
