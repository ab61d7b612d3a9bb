"""The backend of `torch.distributed`. It is imported when the first group is made."""
