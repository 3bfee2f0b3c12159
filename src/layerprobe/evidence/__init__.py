"""What turns a score into a claim: controls, baselines, intervals and the verdict."""
