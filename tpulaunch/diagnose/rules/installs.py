"""Packages that are missing, or that do not fit each other."""

from tpulaunch.diagnose.rule import Rule, Tier

_DOCTOR_PRINTS = "`tpulaunch doctor` prints the exact install line, such as "
# torch_xla's `tpu` extra does not install on Python 3.13.
_TORCH_PAIR = "pip install torch==2.9.0 torch_xla==2.9.0 'libtpu==0.0.21.*'"

RULES = (
    Rule(
        "torch-xla-abi-mismatch",
        "torch and torch_xla come from different releases. Their versions must match.",
        f"{_DOCTOR_PRINTS}{_TORCH_PAIR}",
        ("_XLAC…undefined symbol", "libxla_computation_client.so: undefined symbol"),
        permanent=True,
        handled="`doctor` checks, and `run` refuses.",
    ),
    Rule(
        "libpython-missing",
        "torch_xla needs the shared Python library, and the loader does not find it.",
        "export LD_LIBRARY_PATH=\"$(python -c 'import sys; print(sys.base_prefix)')/lib:"
        '$LD_LIBRARY_PATH"; if it is not there, sudo apt-get install {detail}',
        ("libpython…cannot open shared object file",),
        detail=(r"(libpython3\.\d+)", "libpython3"),
        permanent=True,
        handled="`run` finds it and sets the path.",
    ),
    Rule(
        "libtpu-too-new-for-chip",
        "This libtpu has dropped TPU v2 and v3.",
        "Install a release that still has them: pip install 'jax[tpu]==0.6.2', or " + _TORCH_PAIR,
        ("TPU v2 and v3 are deprecated…no longer",),
        permanent=True,
        handled="`doctor` checks, and `run` refuses.",
    ),
    Rule(
        "libtpu-version-mismatch",
        "libtpu is missing, or is not the build that jaxlib or torch_xla was made for.",
        f"{_DOCTOR_PRINTS}pip install -U 'jax[tpu]', or {_TORCH_PAIR}",
        (
            "Unexpected PJRT_…size: expected #, got #",
            "Mismatched PJRT plugin",
            "plugin PJRT API version…older than",
            "Failed to deserialize the Mosaic module",
            "requires a libtpu version",
            "RuntimeError: …Failed to open libtpu.so",
            "libtpu not found",
            "GetPjrtApi not found",
            "org_tensorflow…not available in this library",
            "is incompatible with jax version",
            "this version of jax requires version",
        ),
        permanent=True,
        handled="`doctor` checks.",
    ),
    Rule(
        "framework-too-old-for-chip",
        "This framework release is older than the TPU generation, and does not find its chips.",
        f"{_DOCTOR_PRINTS}{_TORCH_PAIR}",
        ("does not know this TPU's chips", "Failed to parse TPU version from metadata"),
        permanent=True,
        handled="`doctor` checks.",
    ),
    Rule(
        "tensorflow-grabs-tpu",
        "TensorFlow's TPU build loads libtpu when it is imported, and transformers, Keras or "
        "TensorBoard import it unasked.",
        "pip uninstall -y tensorflow && pip install tensorflow-cpu",
        (
            "Unknown command line flag 'xla_latency_hiding_scheduler_rerun'",
            "TpuEmbeddingEngine…not available in this library",
            "File already exists in database…tsl/",
            "File already exists in database…tensorflow/",
            "File already exists in database…xla/",
        ),
        permanent=True,
        handled="`run` keeps transformers from importing it, and `doctor` warns.",
    ),
    Rule(
        "unknown-libtpu-flag",
        "libtpu or XLA does not know a flag in LIBTPU_INIT_ARGS or XLA_FLAGS.",
        "Remove {detail} from that variable, or install the libtpu that the flag was written for.",
        (
            "Unknown command line flag 'xla",
            "Unknown flags in XLA_FLAGS",
            "Unknown flag in XLA_FLAGS",
        ),
        confirm=r"^(?!.*scheduler_rerun)",
        detail=(r"\b(xla_[a-z0-9_]+)", "the flag"),
        permanent=True,
    ),
    Rule(
        "outdated-install-recipe",
        "The install recipe is for an older Python, or for the TPU Nodes that Colab no longer has.",
        "Drop the old install cell: Kaggle and Colab ship both frameworks. Elsewhere: "
        f"{_TORCH_PAIR}, or pip install -U 'jax[tpu]'",
        (
            "torch…is not a supported wheel on this platform",
            "JAX only supports TPU VMs",
            "HTTP error 403…tpu-pytorch",
            "403 Client Error…tpu-pytorch",
            "tpu-pytorch/wheels…403 Client Error",
            "No matching distribution found for torch_xla",
            "No matching distribution found for torch-xla",
            "Requested backend tpu_driver",
            "Failed to open the gRPC driver",
            "KeyError: 'COLAB_TPU_ADDR'",
            "Unable to initialize backend 'tpu_driver'…(set JAX_PLATFORMS",
        ),
        permanent=True,
        handled="`doctor` prints the install line for this Python.",
    ),
    Rule(
        "torch-xla-api-drift",
        "The calling code was written for another torch_xla release.",
        "Use torch_xla.runtime.world_size() and global_ordinal() for xm.xrt_world_size() and "
        "xm.get_ordinal(). If a library makes the call: pip install -U accelerate transformers. In "
        "place of xla_dist, use `tpulaunch run` on every host.",
        (
            "cannot import name…from 'torch_xla",
            "module 'torch_xla…has no attribute",
            "No module named 'torch_xla.",
        ),
        confirm=r"""(?s)(from|module|named)\s*\W?torch_xla""",
        permanent=True,
        handled="`doctor SCRIPT` finds removed calls, and known bad pairs of versions.",
    ),
    Rule(
        "torch-xla-api-drift",
        "The calling code uses a torch_xla function that is removed in other releases.",
        "Use torch_xla.runtime.world_size() and global_ordinal().",
        ("xrt_world_size…will be removed", "get_ordinal…will be removed"),
        severity="warning",
    ),
    Rule(
        "xrt-leftovers",
        "An old torch_xla is using the XRT runtime, which has no settings here or no service to "
        "reach.",
        f"unset XRT_TPU_CONFIG; export PJRT_DEVICE=TPU; {_TORCH_PAIR}. With no TPU: "
        "pip uninstall torch_xla",
        ("Missing XLA configuration", 'method "RunStep" not implemented'),
        permanent=True,
        handled="`run` configures XRT where torch_xla needs it, and removes it elsewhere.",
    ),
    Rule(
        "missing-module",
        "A module that the job imports is not installed in this Python, or not on its path.",
        "pip install {detail} (the package may have another name); for your own module, run from "
        "the folder that holds it.",
        ("ModuleNotFoundError: No module named",),
        tier=Tier.EXCEPTION,
        detail=(r"No module named '(\w+)", "THE_PACKAGE"),
        permanent=True,
        handled="`run` refuses when the engine's own package is missing.",
    ),
)
