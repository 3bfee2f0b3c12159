"""The ten diagnostic sentence tasks of Conneau et al. (2018), built from a treebank."""
