//! A selector of your own: it ranks tiles by the first 16 columns of Q and K alone.

use burn::tensor::{Device, Distribution, Tensor};
use dsv_attention::{AttentionConfig, Density, Error, Ranking, Selector, SelectorInput, Summary};

#[derive(Debug)]
struct FirstColumns;

impl Selector for FirstColumns {
    fn rank(&self, input: &SelectorInput) -> Result<Ranking, Error> {
        let summary = |x: &Tensor<4>, run| Summary::means(&x.clone().narrow(3, 0, 16), run);
        Ok(Ranking::Products {
            queries: summary(input.q, input.pattern.group())?,
            keys: summary(input.k, input.pattern.unit().keys())?,
        })
    }
}

fn main() -> Result<(), Error> {
    let (device, mut config) = (Device::flex(), AttentionConfig::default());
    (config.density, config.near, config.tail) = (Some(Density::new(0.25)?), 1, false);
    let attention = config.init(1, 2, 64, 0, &device)?;
    let attention = attention.with_selector(FirstColumns);

    // The last of eight tiles stands out in the first column, and the fifth in a later one.
    let q = Tensor::<4>::random([1, 2, 1024, 64], Distribution::Default, &device);
    let k = q.zeros_like().slice_fill([0..1, 0..2, 896..1024, 0..1], 1);
    let k = k.slice_fill([0..1, 0..2, 512..640, 20..21], 9);
    let output = attention.forward(0, q.clone(), k.clone(), k.clone())?;
    assert_eq!(output.dims(), q.dims());

    // The first group takes its own tile, which is the nearest, and the one that the selector likes.
    let keys = attention.attended_keys(0, 0, &q, &k)?;
    assert_eq!(keys.heads[0], Vec::from_iter((0..128).chain(896..1024)));
    println!("the first group attends to keys 0 to 127 and 896 to 1023");
    Ok(())
}
