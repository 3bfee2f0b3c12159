"""The functions that `import layerprobe` offers. Options are the command line's, spelt as keywords."""
