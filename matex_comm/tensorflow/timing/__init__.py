"""Times the script's steps: for the early verdict in a job, and for `matex plan` outside one."""
