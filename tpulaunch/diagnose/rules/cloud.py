"""Several hosts, and the service that provides them."""

from tpulaunch.diagnose.rule import Rule, Tier

RULES = (
    Rule(
        "pod-partial-launch",
        "The runtime is waiting for the slice's other hosts: the script was not started on all of "
        "them, or has died on one.",
        "tpulaunch run --all-hosts {script}, or --this-host-only to debug on one.",
        (
            "TPU backend initialization is taking more than",
            "Did you run your code on all TPU hosts",
        ),
        severity="warning",
        fatal_with=("Failed to establish SliceBuilder", "TPU initialization failed…:8471"),
        hangs=True,
        handled="`run` names the hosts that are missing.",
    ),
    Rule(
        "coordinator-timeout",
        "Not every process reached JAX's coordinator in time: a host was late or had died, or a "
        "firewall blocks its port (8476, or 8482 from JAX 0.8.1).",
        "Start all hosts together with tpulaunch run --all-hosts {script}, and open that port "
        "between them; or raise initialization_timeout.",
        (
            "CoordinationService/RegisterTask",
            "Barrier timed out",
            "DEADLINE_EXCEEDED…coordinat",
            "Timed out waiting for all nodes to connect",
            "Timed out waiting for # tasks",
            "Connect() timed out after",
        ),
        tier=Tier.SYMPTOM,
        handled="`run` has the hosts meet before any opens its chips.",
    ),
    Rule(
        "tpu-preempted",
        "The TPU was preempted. It cannot be used again, and counts against quota until deleted.",
        "Delete it, create another and resume from a checkpoint; tpulaunch run --tpu NAME --create "
        "TYPE --spot {script} does all three.",
        ("PREEMPTED",),
        confirm=(
            r"(?i:state|status)\W{1,12}(is\W+)?PREEMPTED|\s{2}PREEMPTED\b"
            r"|(?i:(tpu|node|slice|instance|vm|worker).{0,80}(was|is|been|got) preempted)"
        ),
        handled="`run --create --spot` recovers.",
    ),
    Rule(
        "tpu-preempted",
        "Another host of the slice went away, and this one crashed for lack of it. On spot TPUs "
        "that is usually a preemption, and not a bug in the job.",
        "Check the TPU's state with `tpulaunch tpu list`. If it is preempted, delete it, create "
        "another and resume; if not, read the log of the host that went first.",
        (
            "Socket closed…grpc_status:14",
            "grpc_status:14…Socket closed",
            "UNAVAILABLE: Socket closed",
            "Raising signal 6 with default behavior",
            "JAX distributed service detected fatal errors",
            "stopped sending heartbeats",
            "lame workers found",
        ),
        tier=Tier.WRAPPER,
    ),
    Rule(
        "pod-ssh-failure",
        "ssh to a worker was refused or dropped. Status 255 is ssh's own, and not the job's.",
        "Load your key (ssh-add ~/.ssh/google_compute_engine) and check the firewall for port 22. "
        "tpulaunch run --tpu NAME {script} retries, and its job outlives the connection.",
        (
            "ssh] exited with return code [255]",
            "scp] exited with return code [255]",
            "Connection to…port 22: Broken pipe",
            "client_loop: send disconnect",
            "Permission denied (publickey",
            "ssh: connect to host",
            "kex_exchange_identification",
            "Host key verification failed",
        ),
        tier=Tier.SYMPTOM,
        handled="`run --hosts` retries, and runs the job apart from the connection.",
    ),
    Rule(
        "zone-stockout",
        "The zone has no free TPU of that type now. Quota does not reserve any.",
        "Try later or elsewhere: tpulaunch tpu create NAME --type TYPE --zone ZONE1,ZONE2, or wait "
        "in line with --queued.",
        (
            "no more capacity in the zone",
            "Insufficient capacity",
            "ZONE_RESOURCE_POOL_EXHAUSTED",
            "does not have enough resources available",
            "Insufficient reserved capacity",
        ),
        fatal_with=("ResourcesUnavailableError",),
        handled="`tpu create` moves on to the next zone.",
    ),
    Rule(
        "quota-exceeded",
        "The project lacks quota. It is separate for each TPU type, zone and region, and for spot.",
        "Ask for the quota named here under IAM & Admin > Quotas, use the zone and type that you "
        "were granted, or delete idle TPUs and queued resources (`tpulaunch tpu list`).",
        (
            "Quota limit…has been exceeded",
            "quota metrics exceed quota limits",
            "Quota exceeded for quota metric",
            "Quota…exceeded. Limit:",
            "Quota…exhausted. Limit",
            "Code: QUOTA_EXCEEDED",
            "Insufficient…quota to satisfy request",
            "You have reached…limit. Please request an increase",
        ),
        permanent=True,
    ),
    Rule(
        "startup-script-failure",
        "Automatic updates held apt's lock, as they do on a VM that has just booted.",
        "Wait for it: apt-get -o DPkg::Lock::Timeout=600 install ...; `tpulaunch startup-script` "
        "writes a script that does.",
        (
            "E: Could not get lock /var/lib/",
            "Unable to acquire the dpkg frontend lock",
            "Unable to lock the administration directory",
        ),
        handled="`startup-script` waits and retries.",
    ),
    Rule(
        "startup-script-failure",
        "The VM's startup script failed. The TPU is still shown as READY.",
        "sudo journalctl -u google-startup-scripts.service",
        ("startup-script…Return code #", "startup-script…exit status #"),
        confirm=r"(code|status) [1-9]",
        tier=Tier.WRAPPER,
    ),
)
