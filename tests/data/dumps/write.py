"""Writes one small batch with pandas and datasets, which the tests do not install. Run it in this folder."""

import datasets
import numpy as np
import pandas as pd

ROWS = {
    "trainer_logprobs": [[-9, -1, -0.4, -2.2], [-0.7, -1.45]],
    "inference_logprobs": [[float("nan"), -1, -0.5, -2], [-0.7, -1.5]],
    "loss_mask": [[False, True, True, True], [True, True]],
}

frame = pd.DataFrame(ROWS).assign(env_name=["a", "b"], prompt='two\nlines, "quoted"')
frame.to_csv("lists.csv")
frame.to_json("default.json")
for orient in ("records", "split", "index", "table"):
    frame.to_json(f"{orient}.json", orient=orient)
frame.to_json("lines.json.gz", orient="records", lines=True)
frame.to_parquet("lists.parquet.gzip", compression="gzip")
frame.to_feather("lists.feather")
pd.DataFrame({name: [list(np.array(row)) for row in rows] for name, rows in ROWS.items()}).to_csv("numpy_scalars.csv")

tokens = frame.explode(list(ROWS)).infer_objects().rename_axis("sequence_id").reset_index()
tokens.to_csv("tokens.csv", index=False)
tokens.to_csv("tokens_european.csv", sep=";", decimal=",")
tokens.to_json("tokens.json")
tokens.to_parquet("tokens.parquet")

dataset = datasets.Dataset.from_dict(ROWS)
dataset.to_csv("datasets.csv")
dataset.to_json("datasets.json")
dataset.save_to_disk("datasets")
