"""Holds the trainer's logprobs against the sampler's: tokens, then totals and a sample, then a cause, then a report.

Throughout, t is the trainer's logprob of a sampled token, q is the sampler's, and d = t - q.
"""
