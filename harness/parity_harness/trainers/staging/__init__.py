"""Sets up, in a side's process, what a trainer's step expects around it. It needs torch, so `bind` imports it."""
