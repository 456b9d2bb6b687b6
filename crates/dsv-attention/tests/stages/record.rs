//! Guards against a model that is loaded from a Burn record and falls back to stage 1.

use burn::module::{Module, ModuleMapper, Param};
use burn::store::ModuleRecord;
use burn::tensor::{Device, Int, Tensor};
use dsv_attention::{AttentionConfig, SparseAttention, Stage};

use crate::{DIM, module, tokens, train};

fn fresh() -> SparseAttention {
    module(|config| (config.dense_steps, config.ramp_steps) = (Some(2), 4))
}

fn output(attention: &SparseAttention) -> Result<Tensor<4>, dsv_attention::Error> {
    attention.attend(1, tokens(9, 1), tokens(9, 1), tokens(9, 1))
}

#[test]
fn a_burn_record_holds_the_predictors_the_stage_and_the_budgets() {
    let mut trained = fresh();
    train(&mut trained, 0..4);
    let bytes = trained.clone().into_record().into_bytes().unwrap();
    let mut loaded = fresh().load_record(ModuleRecord::from_bytes(bytes).unwrap());
    assert_eq!(loaded.stage(), Stage::Sparse);
    let [before, after] = [&trained, &loaded].map(|it| output(it).unwrap().into_data());
    assert_eq!(before, after);
    assert_ne!(before, output(&fresh()).unwrap().into_data());
    let [before, after] = [&mut trained, &mut loaded].map(|it| train(it, 4..5));
    assert_eq!(before, after);
}

#[test]
fn a_record_from_before_the_change_starts_in_stage_one() {
    let without_attention = Vec::<SparseAttention>::new().into_record();
    let loaded = fresh().load_record(without_attention.allow_partial(true));
    assert_eq!(loaded.stage(), Stage::Dense);
    let [found, expected] = [&loaded, &fresh()].map(|it| output(it).unwrap().into_data());
    assert_eq!(found, expected);
}

#[test]
fn a_record_of_other_blocks_is_refused() {
    let other = AttentionConfig::default().init(3, 2, DIM, 0, &Device::flex());
    let record = other.unwrap().into_record();
    assert!(fresh().try_load_record(record.clone()).is_err());
    let forced = fresh().load_record(record.allow_unused(true));
    let message = output(&forced).unwrap_err().to_string();
    assert!(message.contains("has 3 blocks, not 2"), "{message}");
}

#[test]
fn a_damaged_schedule_is_an_error_at_first_use() {
    struct Erase;
    impl ModuleMapper for Erase {
        fn map_int<const D: usize>(&mut self, it: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
            it.map(|tensor| tensor.zeros_like())
        }
    }
    let message = output(&fresh().map(&mut Erase)).unwrap_err().to_string();
    assert!(message.contains("damaged"), "{message}");
}
