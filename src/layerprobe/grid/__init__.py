"""Many runs: study files, clusters and comparisons."""
