//! What a config's clip sizes come to under a codec.

use std::collections::BTreeMap;

use dsv_data::Size;
use dsv_dit::{PATCH, TokenOrder};
use dsv_encoders::VideoCodec;

use super::Config;
use crate::Error;
use crate::crop::Crop;

impl Config {
    /// The order of each bucket's tokens, or why `codec` cannot take a bucket.
    pub fn token_orders(
        &self,
        codec: &dyn VideoCodec,
    ) -> Result<BTreeMap<Size, TokenOrder>, Error> {
        self.check_size()?;
        self.crop(codec)?;
        let order = |&size: &Size| {
            let shape = codec.latent_shape(size.dims())?;
            Ok((size, TokenOrder::new(shape, self.attention.group)?))
        };
        self.buckets()?.sizes().iter().map(order).collect()
    }

    /// `None` unless the config asks for crops.
    pub fn crop(&self, codec: &dyn VideoCodec) -> Result<Option<Crop>, Error> {
        let Some(from) = self.data.crop_from else {
            return Ok(None);
        };
        if !self.data.aspects.is_empty() {
            return Err(Error::Config(
                "data.crop_from gives every clip one shape; leave data.aspects out".into(),
            ));
        }
        Crop::new(from, self.data.size, codec).map(Some)
    }

    /// Refuses a size that tokens do not tile, and offers the nearest that they do.
    pub fn check_size(&self) -> Result<(), Error> {
        let (size, unit) = (self.data.size, self.codec.factor * PATCH);
        let [frames, height, width] = size.dims();
        if height % unit == 0 && width % unit == 0 {
            return Ok(());
        }
        let [height, width] = [height, width].map(|side| ((side + unit / 2) / unit).max(1) * unit);
        Err(Error::Config(format!(
            "size {size} is impossible: height and width must be multiples of {unit}; \
             try {frames}x{height}x{width}"
        )))
    }
}
