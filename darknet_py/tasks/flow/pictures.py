"""Optical flow in colour."""

import cv2
import numpy as np


def flow_picture(flow: np.ndarray) -> np.ndarray:
    """Hue is the direction (red is rightwards), and white is still. The fastest percent has full colour."""
    speed, angle = cv2.cartToPolar(np.nan_to_num(flow[..., 0]), np.nan_to_num(flow[..., 1]), angleInDegrees=True)
    saturation = np.minimum(speed / max(float(np.percentile(speed, 99)), 1e-6), 1)
    hsv = cv2.merge([angle, saturation, np.isfinite(flow).all(-1).astype(np.float32)])
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255 + 0.5, np.uint8)
