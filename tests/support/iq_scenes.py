"""IQ with a known answer, made in k-space: an independent model of what the denoiser meets."""

import numpy as np


def complex_noise(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


def regions(shape):
    z, x = np.indices(shape) / np.array(shape)[:, None, None]
    bright, faint = np.hypot(z - 0.62, x - 0.4), np.hypot(z - 0.18, x - 0.75)
    return {"bright": bright, "faint": faint}


def scene(apertures=4, snr_db=5, shape=(128, 144), seed=0):
    """Noisy and clean (N, H, W): a bright disc and one 10 dB under it. Each aperture sees its own lateral band."""
    rng, (bright, faint) = np.random.default_rng(seed), regions(shape).values()
    spectrum = np.fft.fft2(complex_noise(rng, *shape) * ((bright < 0.25) + 0.316 * (faint < 0.14)))
    kz, kx = np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1])
    centres = np.linspace(-0.03, 0.03, apertures)[:, None, None]
    clean = np.fft.ifft2(spectrum * np.exp(-((kz / 0.2) ** 2) - ((kx - centres) / 0.14) ** 4))
    clean /= np.sqrt(np.mean(abs(clean[:, bright < 0.2]) ** 2))
    noisy = clean + complex_noise(rng, *clean.shape) * 10 ** (-snr_db / 20)
    return noisy.astype(np.complex64), clean.astype(np.complex64)


def masks(shape):
    bright, faint = regions(shape).values()
    return {"bright": bright < 0.2, "faint": faint < 0.1, "empty": (bright > 0.33) & (faint > 0.22)}


def error_db(got, clean):
    """With no gain fitted, so the scale must be right too."""
    return 20 * np.log10(max(np.linalg.norm(got - clean) / np.linalg.norm(clean), 1e-15))


def level_db(got, clean, mask):
    return 10 * np.log10(np.mean(abs(got[..., mask]) ** 2) / np.mean(abs(clean[..., mask]) ** 2))
