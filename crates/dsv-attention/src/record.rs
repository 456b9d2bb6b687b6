//! Puts the schedule into the module's Burn record, so that a loaded model goes on in its stage.
//!
//! A record holds only tensors, and loads one only into a tensor of the same shape. So the schedule
//! is two integer tensors on the host: the length of its JSON, then the bytes.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use dsv_kernels::Error;
use serde::{Deserialize, Serialize};

use crate::module::Run;
use crate::schedule::Schedule;
use crate::snapshot::{VERSION, check_blocks, check_version};

const NAMES: [&str; 2] = ["schedule_length", "schedule"];
/// What Burn's adapters are told of the struct that holds the tensors.
const CONTAINER: &str = "Struct:Run";
/// Far above any real schedule. It keeps a damaged length from exhausting the memory.
const LENGTH_LIMIT: i64 = 1 << 28;

type Integers = Param<Tensor<1, Int>>;

#[derive(Serialize, Deserialize)]
struct Saved<S> {
    version: u32,
    schedule: S,
}

fn parameter(index: usize, data: TensorData) -> Integers {
    let dtype: DType = data.dtype();
    let tensor = Tensor::from_data(data, (&Device::flex(), dtype));
    Param::initialized(ParamId::from(index as u64), tensor)
}

fn length_of(bytes: &[u8]) -> TensorData {
    TensorData::new(vec![bytes.len() as i32], [1])
}

fn contents(bytes: &[u8]) -> TensorData {
    TensorData::new(bytes.to_vec(), [bytes.len()])
}

impl Run {
    fn encoded(&self) -> Vec<u8> {
        let saved = Saved {
            version: VERSION,
            schedule: &self.schedule,
        };
        serde_json::to_vec(&saved).expect("a schedule has only named fields and numbers")
    }

    fn decode(&self, bytes: &[u8]) -> Result<Schedule, Error> {
        let damaged =
            |error| Error::Setting(format!("the record's attention state is damaged: {error}"));
        let saved: Saved<serde_json::Value> = serde_json::from_slice(bytes).map_err(damaged)?;
        check_version(saved.version)?;
        let schedule = Schedule::deserialize(saved.schedule).map_err(damaged)?;
        check_blocks(schedule.profile.blocks().len(), self.plan.len())?;
        Ok(schedule)
    }
}

impl Module for Run {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let bytes = self.encoded();
        for (index, data) in [length_of(&bytes), contents(&bytes)]
            .into_iter()
            .enumerate()
        {
            visitor.enter_module(NAMES[index], CONTAINER);
            visitor.visit_int(&parameter(index, data));
            visitor.exit_module(NAMES[index], CONTAINER);
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let mut mapped = |index: usize, data| {
            mapper.enter_module(NAMES[index], CONTAINER);
            let found = mapper.map_int(parameter(index, data));
            mapper.exit_module(NAMES[index], CONTAINER);
            found.val().into_data()
        };
        let own = self.encoded();
        let length = mapped(0, length_of(&own)).iter::<i64>().next().unwrap_or(0);
        let mut room = own.clone();
        room.resize(length.clamp(1, LENGTH_LIMIT) as usize, 0);
        let bytes: Vec<u8> = mapped(1, contents(&room)).iter().collect();
        // An optimiser maps the module on every step, and changes nothing here.
        if bytes != own {
            match self.decode(&bytes) {
                Ok(schedule) => self.adopt(schedule),
                Err(error) => self.refusal = Some(error),
            }
        }
        self
    }

    fn to_device(mut self, device: &Device) -> Self {
        let optimizers = self.optimizers.into_iter();
        self.optimizers = optimizers.map(|it| it.to_device(device)).collect();
        self.device = device.clone().without_autodiff();
        self.forget_tensors();
        self
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn materialize(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn train(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Run {
    fn content(&self, content: Content) -> Option<Content> {
        let stage = self.schedule.stage(&self.config);
        let steps = self.schedule.step;
        let text = format!("stage {} after {steps} steps", stage.number());
        content.add_formatted(&text).optional()
    }
}

impl ModuleDisplay for Run {}
