"""The steps of ``gpu_check.sh``. Running them needs only the standard library."""
