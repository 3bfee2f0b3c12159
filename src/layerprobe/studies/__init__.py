"""The workflows that join the parts."""
