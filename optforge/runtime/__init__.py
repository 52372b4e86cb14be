"""What the other layers run on: devices, ranks, their launcher, clocks, memory and torch's private APIs."""
