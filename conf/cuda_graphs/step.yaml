# Forward, backward and optimizer in one CUDA graph; the decode step when generating.
name: step
