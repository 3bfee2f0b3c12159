"""Probe the stages of an image network for digits, as Alain and Bengio did. Usage: image_network.py [RUN]"""

import sys

import torch
from sklearn.datasets import load_digits
from transformers import AutoModel

import layerprobe as lp

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
images = torch.nn.functional.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1)

network = AutoModel.from_pretrained("microsoft/resnet-50")
stages = ["embedder", *(f"encoder.stages.{stage}" for stage in range(4))]
states = lp.capture(network, images.split(128), stages)

run = lp.sweep_arrays(states, digits.target)
folder = run.save(sys.argv[1] if len(sys.argv) > 1 else "runs/digits")
for layer in run.result.layers:
    print(f"{layer.name:18}{layer.score.value:.3f}")
print(f"Report: {folder / 'report.html'}")
