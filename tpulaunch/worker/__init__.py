"""The part that runs inside the job, and the only one that imports a framework.

    keeper          reaps orphans, and kills everything below it when the supervisor lets go
    └─ nursery      imports the heavy libraries once, then only forks
       ├─ driver    runs the engine: xmp.spawn, accelerate launch, or the script itself
       └─ ranks     forked on the driver's orders

It needs only the standard library, because the job's Python may not be the launcher's.
"""
