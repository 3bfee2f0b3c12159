"""How models of images and of sound read."""
