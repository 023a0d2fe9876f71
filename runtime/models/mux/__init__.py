"""The MUX-USCT runtime, which turns waveforms into speed-of-sound maps and reports the probe's health."""
