"""Files for another system to run the job from: a VM's startup script, and a JobSet."""
