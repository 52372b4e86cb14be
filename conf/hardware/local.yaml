# The device that `device` picks on this machine. What the table lacks is measured.
name: local
