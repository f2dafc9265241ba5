"""The parts of torch that other packages replace, each through `Patches`."""

# The three things that every training loop does, and what sets them up.
MODULE_CALL = "torch.nn:Module.__call__"
BACKWARD = "torch.autograd:backward"
GRAD = "torch.autograd:grad"
STEP_DECORATOR = "torch.optim:Optimizer.profile_hook_step"  # wraps each class's `step`, once
ADD_PARAM_GROUP = "torch.optim:Optimizer.add_param_group"
MODULE_PICKLING = "torch.nn:Module.__reduce_ex__"
COMPILE = "torch:compile"
GRADIENT_HOOK = "torch:Tensor.register_hook"
ACCUMULATED_HOOK = "torch:Tensor.register_post_accumulate_grad_hook"
RETAIN_GRAD = "torch:Tensor.retain_grad"
MODULE_BACKWARD_HOOKS = "torch.utils.hooks:BackwardHook.__init__"
AVERAGED_WEIGHTS = "torch.optim.swa_utils:_group_tensors_by_device_and_dtype"

DDP = "torch.nn.parallel:DistributedDataParallel.__init__"
FULLY_SHARD = "torch.distributed.fsdp:fully_shard"
FSDP1 = "torch.distributed.fsdp:FullyShardedDataParallel.__init__"
TENSOR_PARALLEL = "torch.distributed.tensor.parallel:parallelize_module"
END_OF_GROUP = "torch.distributed:destroy_process_group"
JOIN = "torch.distributed.algorithms.join:Join"
# Of `torch.distributed`, each with the parameter that it writes to.
COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "reduce", "broadcast", "scatter"), "tensor"),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "all_to_all_single"), "output"),
    **dict.fromkeys(("all_gather_object", "broadcast_object_list"), "object_list"),
    "all_gather": "tensor_list",
    "all_gather_into_tensor": "output_tensor",
    "all_to_all": "output_tensor_list",
    "gather": "gather_list",
    "barrier": None,
}

AUTOCAST_INIT = "torch:autocast.__init__"
AUTOCAST_ENTER = "torch:autocast.__enter__"
AUTOCAST_EXIT = "torch:autocast.__exit__"

# Calls whose insides a torch function mode does not see.
CUSTOM_FUNCTION = "torch.autograd:Function.apply"
MODULE_BODY = "torch.nn:Module._call_impl"
OP_CALLS = ("torch._ops:OpOverload.__call__", "torch._ops:OpOverloadPacket.__call__")
OPAQUE_CALLS = (
    "torch.jit:ScriptFunction.__call__",
    "torch:ScriptMethod.__call__",
    "torch:Tensor.as_subclass",
)

LOADER_START = "torch.utils.data:DataLoader.__iter__"
LOADER_NEXT = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
SEEDS = (
    *("torch:manual_seed", "torch.random:manual_seed"),
    *("torch.cuda:manual_seed", "torch.cuda:manual_seed_all"),
)
TENSORBOARD_SCALAR = "torch.utils.tensorboard.writer:SummaryWriter.add_scalar"

# These open a file in native code. Each with the position and the name of its path.
FILE_WRITERS = dict.fromkeys(
    (
        "torch.serialization:save",
        "torch.jit._serialization:save",
        "torch.jit._script:RecursiveScriptModule.save",
    ),
    (1, "f"),
)
FILE_READERS = dict.fromkeys(
    ("torch.serialization:load", "torch.jit._serialization:load"), (0, "f")
)

# How Python gets at a tensor's values.
READERS = {
    name: f"torch:Tensor.{name}"
    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__index__", "__float__")
}
ATTENTION = "torch.nn.functional:scaled_dot_product_attention"
FLEX_ATTENTION = "torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__"
RNNS = tuple(f"torch._VF:{kind}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"))
PACK_SEQUENCE = "torch._VF:_pack_padded_sequence"


# Not replaced, but known by name.
DYNAMO, INDUCTOR = "torch._dynamo", "torch._inductor"
