"""The commands that probe every site: `sweep`, `sweep-arrays` and `structure`."""
