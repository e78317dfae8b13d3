"""`parity port`: one trainer's settings, as another's."""
