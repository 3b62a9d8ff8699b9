import torch
from torch import nn

import tdrl
from tdrl.algorithms import SACConfig
from tdrl.cli import launch


def main(config):
    torch.manual_seed(0)
    tdrl.train(config, actor=nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 2)))


launch(SACConfig, main)
