@jaxtyped(typechecker=beartype)
@torch.compile(dynamic=True)
def selective_log_softmax(
    logits: Float[Tensor, "batch seq vocab"], index: Int[Tensor, "batch seq"]
) -> Float[Tensor, "batch seq"]:
    return torch.log_softmax(logits, -1).gather(-1, index[..., None])[..., 0]
