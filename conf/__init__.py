"""The config groups. Hydra reaches them as pkg://optforge.conf."""
