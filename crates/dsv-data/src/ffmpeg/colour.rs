//! Brings HDR and other BT.2020 video to BT.709, as a player does for an ordinary screen. FFmpeg's
//! own filter for this is missing from many builds.

/// How signals stand for light.
#[derive(Clone, Copy, Debug)]
pub(super) enum Transfer {
    /// SMPTE ST 2084.
    Pq,
    /// ARIB STD-B67, on a display of 1,000 nits.
    Hlg,
    /// BT.1886.
    Gamma,
}

/// HDR's reference white, from ITU-R BT.2408.
const WHITE_NITS: f32 = 203.0;
const GAMMA: f32 = 2.4;
/// Light up to this share of white is kept. Above it, highlights are compressed towards white.
const KNEE: f32 = 0.75;
/// Linear BT.2020 to linear BT.709, from ITU-R BT.2407.
const TO_BT709: [[f32; 3]; 3] = [
    [1.6605, -0.5876, -0.0728],
    [-0.1246, 1.1329, -0.0083],
    [-0.0182, -0.1006, 1.1187],
];

fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

impl Transfer {
    /// A signal's light as a share of white. The formulas are BT.2100's.
    fn light(self, signal: f32) -> f32 {
        match self {
            Self::Pq => {
                let root = signal.powf(32.0 / 2523.0);
                let share =
                    (root - 107.0 / 128.0).max(0.0) / (2413.0 / 128.0 - 299.0 / 16.0 * root);
                share.powf(8192.0 / 1305.0) * 10_000.0 / WHITE_NITS
            }
            Self::Hlg => {
                let scene = if signal <= 0.5 {
                    signal * signal / 3.0
                } else {
                    (((signal - 0.559_910_7) / 0.178_832_77).exp() + 0.284_668_92) / 12.0
                };
                // The system gamma goes on each channel, as in FFmpeg's `zscale`, not on luminance.
                scene.powf(1.2) * 1000.0 / WHITE_NITS
            }
            Self::Gamma => signal.powf(GAMMA),
        }
    }

    /// 8-bit BT.709 from 16-bit little-endian RGB.
    pub fn to_sdr(self, rgb48: &[u8]) -> Vec<u8> {
        let table =
            Vec::from_iter((0..=u16::MAX).map(|code| self.light(f32::from(code) / 65_535.0)));
        let pixel = |bytes: &[u8; 6]| {
            let code = |at: usize| usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
            let light = [0, 2, 4].map(|at| table[code(at)]);
            let light = TO_BT709.map(|row| dot(row, light).max(0.0));
            let peak = light.into_iter().fold(0.0, f32::max);
            let scale = match self {
                Self::Pq | Self::Hlg if peak > KNEE => {
                    (1.0 - (1.0 - KNEE) * ((KNEE - peak) / (1.0 - KNEE)).exp()) / peak
                }
                _ => 1.0,
            };
            light.map(|it| (255.0 * (it * scale).powf(GAMMA.recip())).round() as u8)
        };
        rgb48.as_chunks().0.iter().flat_map(pixel).collect()
    }
}
