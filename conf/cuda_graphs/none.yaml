# No capture.
name: none
