//! Guards against CUDA that does not compile, spills registers or serialises its `wgmma`, on a
//! machine without a GPU. The real host code runs with buffers on a wgpu device, and each launch
//! hands its kernel here instead.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::Compiler;
use cubecl::prelude::*;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Cuda;
use rayon::prelude::*;

use super::launch::empty;
use super::layers::{adamw, muon};
use crate::backend::Kernels;
use crate::layers::{AdamWStep, Layer, Layers, MuonStep};
use crate::problem::{Problem, Quota, Scoring, Totals};
use crate::{KernelPath, Pattern, Unit};

/// Shared memory for one cube on an A100, on the smaller Ampere cards, and on Hopper.
const SHARED_LIMITS: [(KernelPath, &str, usize); 3] = [
    (KernelPath::Mma, "sm_80", 163 << 10),
    (KernelPath::Mma, "sm_86", 99 << 10),
    (KernelPath::Hopper, "sm_90a", 227 << 10),
];

/// The producer, with its 24 registers, keeps a few words in memory between jobs.
const SPILL_LIMIT: u32 = 32;

struct Collector {
    properties: Arc<DeviceProperties>,
    seen: HashSet<KernelId>,
    /// Each kernel's name and CUDA source.
    sources: Vec<(String, String)>,
}

thread_local! {
    static COLLECTOR: RefCell<Option<Collector>> = const { RefCell::new(None) };
}

/// The device to expand kernels for, while this thread collects them.
pub fn target() -> Option<(Arc<DeviceProperties>, Arc<TargetProperties>)> {
    COLLECTOR.with_borrow(|collector| {
        collector
            .as_ref()
            .map(|it| (it.properties.clone(), Arc::default()))
    })
}

pub fn collect(kernel: &dyn CubeKernel) {
    COLLECTOR.with_borrow_mut(|collector| {
        let collector = collector.as_mut().expect("only called while collecting");
        if !collector.seen.insert(kernel.id()) {
            return;
        }
        let mut definition = kernel.define();
        definition.settings.execution_mode = ExecutionMode::Unchecked;
        let name = definition.settings.kernel_name.clone();
        let supports_features = CppSupportedFeatures {
            grid_constants: true,
            fast_math: true,
            ..Default::default()
        };
        let options = CompilationOptions {
            warp_size: 32,
            supports_features,
            ..Default::default()
        };
        let compiled = CppCompiler::<Cuda>::default()
            .compile(definition, &options)
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(
            compiled.shared_memory_size <= collector.properties.hardware.max_shared_memory_size,
            "{name} needs too much shared memory"
        );
        collector.sources.push((name, compiled.to_string()));
    });
}

/// Launches every kernel of `path`, for each head dimension and for both kinds of unit.
fn launch_all(like: &CubeTensor, path: KernelPath) {
    let shapes = [
        (128, 128, Unit::Tile128),
        (128, 128, Unit::Key),
        (64, 64, Unit::Tile64),
        (96, 128, Unit::Tile128),
        (256, 128, Unit::Tile128),
    ];
    let portable = (KernelPath::Portable, (64, 128, Unit::Tile128));
    for (path, (head_dim, group, unit)) in shapes
        .map(|shape| (path, shape))
        .into_iter()
        .chain([portable])
    {
        let pattern = Pattern::new(group, unit).unwrap().with_tail(true);
        if path.serving(pattern, head_dim) != path {
            continue;
        }
        let selected = Some(Totals {
            entries: 1,
            widest: 1,
        });
        let problem = Problem {
            path,
            heads: 1,
            queries: 128,
            keys: 128,
            head_dim,
            scale: 1.0,
            pattern,
            selected,
        };
        let (x, bits) = (
            || empty(like, [1, 1, 128, head_dim], path.dtype()),
            like.clone(),
        );
        let (output, log_sum_exp) = CubeBackend::forward(x(), x(), x(), bits.clone(), problem);
        CubeBackend::backward(x(), x(), x(), bits, output, log_sum_exp, x(), problem);
        CubeBackend::run_means(x(), 16);
    }
    let sizes = Scoring {
        heads: 1,
        query_rows: 8,
        proxies: 8,
        key_rows: 8,
        rows_per_unit: 8,
        last_weight: 1.0,
        rank: 16,
        scale: 1.0,
    };
    let x = || empty(like, [1, 1, 8, 16], DType::F32);
    let quota = |each| Quota {
        counts: vec![1],
        required: vec![0; each],
        each,
    };
    CubeBackend::select(x(), x(), quota(1), 2, sizes);
    let rounded = || empty(like, [1, 1, 8, 16], DType::BF16);
    for each in [0, 1] {
        CubeBackend::select(rounded(), rounded(), quota(each), 2, sizes);
    }
    let wide = || empty(like, [1, 1, 8, 128], DType::BF16);
    CubeBackend::select(wide(), wide(), quota(1), 2, Scoring { rank: 128, ..sizes });
    CubeBackend::scores(x(), x(), sizes);
    CubeBackend::critical(x(), x(), 0.9, sizes);
}

/// Launches the fused layers' kernels in both directions, in bf16 and at Wan 1.3B's width.
fn launch_layers(like: &CubeTensor) {
    let x = || empty(like, [1, 256, 1536], DType::BF16);
    let (row, flat) = (
        empty(like, [1, 1, 1536], DType::F32),
        empty(like, [1536], DType::F32),
    );
    let rows = |count| vec![row.clone(); count];
    for (layer, inputs, kept_from) in [
        (Layer::CentredNorm, [vec![x()], rows(2)].concat(), 0),
        (
            Layer::HeadNorm { heads: 12 },
            [vec![x()], rows(3)].concat(),
            0,
        ),
        (
            Layer::Transpose,
            vec![empty(like, [1, 256, 12, 128], DType::BF16)],
            1,
        ),
        (Layer::GatedAdd, [vec![x(), x()], rows(1)].concat(), 1),
        (Layer::Gelu, vec![x()], 0),
    ] {
        let output = CubeBackend::layer(layer, inputs.clone());
        CubeBackend::layer_gradients(layer, inputs[kept_from..].to_vec(), output, &[true; 3]);
    }
    let only_bias = [false, false, true];
    CubeBackend::layer_gradients(
        Layer::Linear,
        [vec![x()], rows(2)].concat(),
        x(),
        &only_bias,
    );
    adamw::step(
        flat.clone(),
        (0..4).map(|_| empty(like, [1536], DType::F32)).collect(),
        AdamWStep::new(1, 1.0),
    );
    let step = MuonStep::new(1.0);
    let [momentum, direction] = muon::accumulate(flat.clone(), flat.clone(), step, DType::BF16);
    let stack = muon::stack(vec![direction.clone()], [32, 48]);
    muon::shift_and_scale(&stack, 1.0, Some((&muon::traces(&stack), 0.5)));
    muon::descend(momentum.clone(), Some(momentum), direction, [1.0; 3]);
    adamw::squared_norm(vec![flat]);
}

/// Compiles as CubeCL and the driver do: to PTX with NVRTC, then with `ptxas`. Returns its report.
fn compile(toolkit: &Path, architecture: &'static str, stem: &Path, source: &str) -> String {
    std::fs::write(stem.with_extension("cu"), source).unwrap();
    let include_paths = ["include", "include/cccl"]
        .map(|folder| toolkit.join(folder).display().to_string())
        .into();
    let options = cudarc::nvrtc::CompileOptions {
        arch: Some(architecture),
        include_paths,
        ..Default::default()
    };
    let ptx = cudarc::nvrtc::compile_ptx_with_opts(source, options)
        .unwrap_or_else(|error| panic!("{}: {error}", stem.display()));
    std::fs::write(stem.with_extension("ptx"), ptx.to_src()).unwrap();
    let mut ptxas = Command::new(toolkit.join("bin/ptxas"));
    ptxas
        .args(["-v", "-arch", architecture, "-o"])
        .args(["cubin", "ptx"].map(|extension| stem.with_extension(extension)));
    let result = ptxas.output().expect("ptxas in the toolkit's bin folder");
    let report = String::from_utf8_lossy(&result.stderr).into_owned();
    assert!(result.status.success(), "{}: {report}", stem.display());
    report
}

#[test]
fn the_generated_cuda_compiles_for_ampere_and_hopper() {
    let Some(toolkit) = std::env::var_os("DSV_CUDA_TOOLKIT").map(PathBuf::from) else {
        return writeln!(
            std::io::stderr(),
            "SKIPPED: set DSV_CUDA_TOOLKIT to compile the generated CUDA"
        )
        .unwrap();
    };
    let Some(device) = crate::devices::wgpu() else {
        return;
    };
    let DispatchDevice::Cube(device) = device.as_dispatch() else {
        unreachable!("wgpu is a CubeCL runtime")
    };
    let client = device.client();
    let like = CubeTensor::new_contiguous(
        client.clone(),
        device.clone(),
        Shape::new([4]),
        client.empty(16),
        DType::I32,
    );
    // The sources stay beside the test program, for `nvdisasm` and for reading.
    let folder = std::env::current_exe().unwrap().with_file_name("cuda");
    std::fs::create_dir_all(&folder).unwrap();

    let mut faults = Vec::new();
    for (path, architecture, shared_limit) in SHARED_LIMITS {
        let mut properties = client.properties().clone();
        properties.hardware.max_shared_memory_size = shared_limit;
        cubecl_cpp::register_supported_types(&mut properties);
        COLLECTOR.set(Some(Collector {
            properties: Arc::new(properties),
            seen: HashSet::new(),
            sources: Vec::new(),
        }));
        launch_all(&like, path);
        launch_layers(&like);
        let sources = COLLECTOR.take().expect("set above").sources;
        assert!(sources.len() > 15);
        faults.par_extend(
            sources
                .par_iter()
                .enumerate()
                .filter_map(|(index, (name, source))| {
                    let stem = folder.join(format!("{architecture}-{index}-{name}"));
                    let report = compile(&toolkit, architecture, &stem, source);
                    println!("{}\n{report}", stem.display());
                    let spilled = report
                        .split(" bytes spill stores")
                        .next()
                        .and_then(|text| text.rsplit(' ').next()?.parse::<u32>().ok());
                    let slow = name.starts_with("hopper")
                        && (report.contains("Performance Loss")
                            || spilled.is_none_or(|bytes| bytes > SPILL_LIMIT));
                    slow.then_some(report)
                }),
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
