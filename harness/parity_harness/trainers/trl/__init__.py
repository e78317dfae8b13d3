"""TRL's trainers. The loss is `compute_loss`, on an instance that was never constructed and has no model."""
