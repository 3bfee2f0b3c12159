"""The backbones that read files: one for images, and one for sound."""
