"""What tensor and context parallelism have in common."""
