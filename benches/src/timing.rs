//! Wall-clock timing of one call at a time, with the device idle before it and after it.

use std::path::Path;
use std::time::{Duration, Instant};

use burn::tensor::Device;
use criterion::{Criterion, SamplingMode};

const WARM_UP: Duration = Duration::from_millis(500);
const MEASUREMENT: Duration = Duration::from_secs(1);

/// Criterion takes ten samples or more. A call longer than this is timed three times instead.
const TOO_LONG_FOR_CRITERION: Duration = Duration::from_millis(300);

pub struct Timer {
    device: Device,
    criterion: Option<Criterion>,
}

impl Timer {
    pub fn new(device: &Device, folder: &Path, quick: bool) -> Self {
        let criterion = || {
            Criterion::default()
                .output_directory(folder)
                .without_plots()
                .sample_size(10)
                .nresamples(2000)
        };
        Self {
            device: device.clone(),
            criterion: (!quick).then(|| {
                criterion()
                    .warm_up_time(WARM_UP)
                    .measurement_time(MEASUREMENT)
            }),
        }
    }

    /// The median time of `call`, in milliseconds.
    pub fn median_ms(
        &mut self,
        name: &str,
        mut call: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<f64> {
        let mut once = || {
            let start = Instant::now();
            call()?;
            self.device.sync()?;
            anyhow::Ok(start.elapsed())
        };
        // The first call compiles the kernels.
        once()?;
        let mut times = vec![once()?];
        match &mut self.criterion {
            Some(criterion) if times[0] < TOO_LONG_FOR_CRITERION => {
                let mut batches: Vec<anyhow::Result<Vec<Duration>>> = Vec::new();
                let mut group = criterion.benchmark_group("attention");
                group
                    .sampling_mode(SamplingMode::Flat)
                    .bench_function(name, |bencher| {
                        bencher.iter_custom(|calls| {
                            let start = Instant::now();
                            batches.push((0..calls).map(|_| once()).collect());
                            start.elapsed()
                        });
                    });
                group.finish();
                // The last ten batches are criterion's samples; the earlier ones were its warm-up.
                let batches = batches.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
                times = batches[batches.len() - 10..].concat();
            }
            _ => times.extend([once()?, once()?]),
        }
        times.sort();
        Ok(1e3 * times[times.len() / 2].as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn criterion_gets_its_samples_and_a_failing_call_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let mut timer = Timer::new(&Device::flex(), folder.path(), false);
        let nap = || std::thread::sleep(Duration::from_millis(2));
        let ms = timer.median_ms("tiles/1/0.1", || {
            nap();
            Ok(())
        });
        assert!(ms.unwrap() >= 2.0);
        assert!(folder.path().join("attention").is_dir());

        let mut calls = 0;
        let failed = timer.median_ms("failing", || {
            nap();
            calls += 1;
            anyhow::ensure!(calls != 20, "the twentieth call");
            Ok(())
        });
        assert_eq!(failed.unwrap_err().to_string(), "the twentieth call");
    }
}
