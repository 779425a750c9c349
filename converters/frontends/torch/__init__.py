"""PyTorch's programs: TorchScript, `torch.export`, and live modules by way of those."""
