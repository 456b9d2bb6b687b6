//! Looks at single heads of a sequence that ranks share. Every rank gets the same results.

use burn::tensor::Tensor;
use dsv_attention::{AttendedKeys, HeadMeasurement};

use crate::attention::check;
use crate::{Error, Split};

impl Split<'_> {
    /// Each head's recall, density, output error and skill over the whole sequence.
    pub fn measure_heads(
        &self,
        block: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
        v: &Tensor<4>,
    ) -> Result<Vec<HeadMeasurement>, Error> {
        let (attention, sp_group) = (self.attention, &self.sp_group);
        check(&sp_group.group, &sp_group.placement, &[q, k, v])?;
        let [q, k, v] = [q, k, v].map(|x| x.clone().inner());
        let output = self.attend(block, q.clone(), k.clone(), v.clone())?;
        attention
            .measure_heads_on(block, [&q, &k, &v], &output, sp_group)
            .map_err(|error| sp_group.group.explain(error))
    }

    /// The keys of the group that holds the query `token` of the whole sequence.
    pub fn attended_keys(
        &self,
        block: usize,
        token: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
    ) -> Result<AttendedKeys, Error> {
        let (attention, sp_group) = (self.attention, &self.sp_group);
        check(&sp_group.group, &sp_group.placement, &[q, k])?;
        attention
            .attended_keys_on(block, token, [q, k], sp_group)
            .map_err(|error| sp_group.group.explain(error))
    }
}
