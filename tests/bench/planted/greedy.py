import torch


def job(batch):
    torch.empty(1 << 50)
