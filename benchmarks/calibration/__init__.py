"""Whether verdicts and intervals keep their promises, in worlds whose truth is planted.

The worlds use the public API alone. An effect must be found only where an ideal test on the same rows would
nearly always find it, so a world's sizes follow from that and never from layerprobe's results.
"""
