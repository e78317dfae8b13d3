"""`parity step`: launch -> capture -> comparable -> difference -> causes -> report. `trial` drives them."""
