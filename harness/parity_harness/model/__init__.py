"""The plain records that cross between processes: arrays, never tensors."""
