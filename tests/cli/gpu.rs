//! The CUDA build, on two emulated GPUs whose allocations and launches can be counted and failed.

use std::process::Command;

use rollbook_core::{Sequence, Target};
use rollbook_model::{AdapterFiles, ModelFiles};
use rollbook_train::{Checkpoint, Device, Example, Hardware, Job};
use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, STORE, assert_says, finish};
use crate::support::{assert_gradient_within, tiny_model};

/// Makes CubeCL give each buffer an allocation of its own, so that each is checked, and can fail.
const EXACT_ALLOCATIONS: &str = "[memory]\npersistent_memory = \"enforced\"";

fn on_gpu() -> Crossing {
    let crossing = Crossing::quick();
    crossing.edit("crossing.toml", |text| text.replace(r#"device = "cpu""#, r#"device = "cuda""#));
    crossing.write("cubecl.toml", EXACT_ALLOCATIONS);
    crossing
}

/// What the emulated GPUs were asked to do by a command that must succeed.
struct Events(String);

impl Events {
    fn of(folder: &Folder, command: &mut Command) -> (Self, String) {
        folder.write("events", "");
        let (printed, _) = finish(command.env("EMULATED_GPU_LOG", folder.path("events")), 0);
        (Self(folder.read("events")), printed)
    }

    fn count(&self, part: &str) -> usize {
        self.0.lines().filter(|line| line.contains(part)).count()
    }
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn a_whole_run_samples_and_trains_on_both_gpus_and_they_agree() {
    let crossing = on_gpu();
    let (events, _) = Events::of(&crossing, &mut crossing.command("run crossing.toml --set model.devices=[0,1]"));
    assert_eq!(crossing.number("select count(*) from policies where phase = 'rl'"), 3.0);
    assert_eq!(crossing.number("select count(*) from rollouts where error is not null"), 0.0);
    let mismatch = "select count(*), max(value) < 0.05 from metrics where name like '%mismatch/mean'";
    assert_eq!(crossing.rows(mismatch), json!([[3, true]]));
    // The first check of a GPU draws four tokens and has one layer.
    for gpu in 0..2 {
        assert!(events.count(&format!("{gpu} launch draw_tokens")) > 20);
        assert!(events.count(&format!("{gpu} launch attention_key_gradient")) > 6);
    }
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn a_schedule_samples_on_one_gpu_and_trains_on_the_other() {
    let crossing = on_gpu();
    let cadences =
        ["sft", "rollout", "score", "advantage", "train", "eval"].map(|stage| format!("{stage} = \"50ms\"\n"));
    crossing.edit("crossing.toml", |text| format!("{text}\n[schedule]\n{}", cadences.concat()));
    let schedule = "schedule crossing.toml --set model.devices=[1] --set model.sampling_devices=[0]";

    // A failed GPU is not tried again, as a failed store would be.
    let (_, said) = finish(crossing.command(schedule).env("EMULATED_GPU_FAIL_LAUNCH", "450"), 1);
    assert_says(&said, &["the GPU failed"]);
    let (events, _) = Events::of(&crossing, &mut crossing.command(schedule));
    assert_eq!(crossing.number("select count(*) from policies where phase = 'rl'"), 3.0);
    assert_eq!([events.count("1 launch draw_tokens"), events.count("0 launch attention_key_gradient")], [4, 1]);
    assert!(events.count("0 launch draw_tokens") > 20 && events.count("1 launch attention_key_gradient") > 6);
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn two_gpus_give_the_gradient_of_one() {
    let folder = tiny_model("qwen3");
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"]
        .map(|name| std::fs::read(folder.join("adapter").join(name)).unwrap());
    let checkpoint = Checkpoint { adapter: AdapterFiles { config, weights }, optimizer: None };
    let examples = Vec::from_iter((0..5).map(|rollout| {
        let ids = Vec::from_iter((0..30 + 3 * rollout as u32).map(|place| (place * 7 + rollout as u32) % 256));
        let targets = (10..ids.len()).map(|position| Target { position, ..Target::default() }).collect();
        Example::new(Sequence { ids, targets }, 1.0, rollout, 1.0)
    }));
    let differentiate = |training: Vec<usize>| {
        let hardware = Hardware { training, ..Device::Cuda.into() };
        let job = Job { precision: None, rank: 8, tokens: 256 };
        let mut learner = hardware.load(&ModelFiles::in_folder(&folder).unwrap(), job).unwrap();
        learner.restore(&checkpoint).unwrap();
        [(); 2].map(|()| learner.differentiate(&examples).unwrap())
    };
    let [one, _] = differentiate(vec![0]);
    let [two, again] = differentiate(vec![0, 1]);
    assert!(two == again && two != one);
    // Keys fall into other tiles, so attention's weights round differently.
    assert_gradient_within(&two[0], &one[0], 0.005, "log-probabilities");
    assert_gradient_within(&two[1], &one[1], 0.02, "gradient");
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn a_failed_allocation_or_launch_exits_with_1_and_stores_nothing() {
    let crossing = on_gpu();
    let unbroken = format!("--store {}", crossing.store("unbroken"));
    for stages in ["prepare", "sft", "rollout", "score advantage", "train"] {
        if !["sft", "rollout", "train"].contains(&stages) {
            crossing.stages(stages, &unbroken);
            crossing.stages(stages, "");
            continue;
        }
        let words = format!("{stages} crossing.toml --set rollout.max_concurrency=12");
        let (events, _) = Events::of(&crossing, &mut crossing.command(&format!("{words} {unbroken}")));
        let [allocations, launches] = [" allocate ", " launch "].map(|kind| events.count(kind));
        // A step's tasks are drawn and committed before any GPU is used.
        let stored = || {
            let mut content = crossing.content(STORE);
            content.retain(|path, _| !path.starts_with("tables/draws/"));
            content
        };
        let before = stored();
        // The last few allocations depend on whether the GPU's thread has yet let go of an earlier buffer.
        let points = [1, allocations / 2, allocations * 7 / 10, allocations * 17 / 20]
            .map(|point| ("ALLOCATION", point, "out of memory"));
        for (kind, point, cause) in points.into_iter().chain([("LAUNCH", launches - 2, "OUT_OF_RESOURCES")]) {
            let (_, said) =
                finish(crossing.command(&words).env(format!("EMULATED_GPU_FAIL_{kind}"), point.to_string()), 1);
            assert_says(&said, &["the GPU failed", cause]);
            assert!(!said.contains("panicked") && stored() == before, "{stages}, {kind} {point}: {said}");
        }
        crossing.ok(&words);
    }
    assert_eq!(crossing.content(STORE), crossing.content("unbroken"));
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn a_gpu_that_computes_wrongly_is_caught_before_it_is_used() {
    for kernel in ["attention_key_gradient", "add_parts", "draw_tokens", "copy_rows_i_f32_o_f32"] {
        let folder = Folder::new();
        let mut command = folder.command("bench --shape tiny --device cuda --train 1x8");
        assert_says(
            &finish(command.env("EMULATED_GPU_SKIP", kernel), 1).1,
            &["GPU 0", "computes a small model wrongly"],
        );
    }
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn both_sets_of_kernels_pass_verify() {
    for (flags, kernels) in [("--tokens 700", "tuned kernels"), ("--set model.precision=f32", "burn's operations")] {
        let (printed, _) = Folder::new().ok(&format!("bench --shape tiny --device cuda --verify {flags}"));
        assert_says(&printed, &["GPU 0 (emulated GPU)", kernels]);
    }
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn experts_windows_recurrence_and_quantised_weights_pass_verify() {
    for (name, bits) in [("granitemoe", Some(4)), ("gpt_oss", None), ("qwen3_5_moe", Some(8))] {
        let mut files = ModelFiles::in_folder(&tiny_model(name)).unwrap();
        files.config.quantize(bits);
        files.config.adapt_experts().unwrap();
        let (placement, gaps) =
            rollbook_train::verify(Device::Cuda, &files, Job { precision: None, rank: 4, tokens: 256 }).unwrap();
        assert_says(&placement.device, &["tuned kernels"]);
        assert!(gaps.iter().all(|gap| gap.value <= gap.tolerance), "{name}: {gaps:?}");
    }
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn what_is_missing_is_named_and_compiled_kernels_are_kept() {
    let folder = Folder::new();
    let bench = |flags: &str| folder.command(&format!("bench --shape tiny --repeats 1 --train 1x8 {flags}"));
    let toolkit = folder.path("toolkit");
    let said = finish(bench("--device cuda").env("CUDA_PATH", &toolkit), 2).1;
    assert_says(&said, &["cuda_runtime.h is not in", "cuda-cudart-dev", "CUDA_PATH"]);
    assert_says(
        &finish(bench("").env("CUDA_PATH", &toolkit), 0).0,
        &["the CPU", "not on this machine's GPU", "CUDA_PATH"],
    );
    assert_says(&finish(bench("--device cuda").env("EMULATED_GPU_COUNT", "0"), 2).1, &["no usable GPU"]);
    assert_says(&finish(bench("").env("EMULATED_GPU_CAPABILITY", "75"), 2).1, &["has no bf16", "f32"]);
    assert_says(&finish(&mut bench("--set model.devices=[0,2]"), 2).1, &["there is no GPU 2", "0 to 1"]);
    assert_says(&finish(&mut bench("--set model.devices=[1,1]"), 2).1, &["names GPU 1 twice"]);

    // With empty headers nothing compiles, so only what was kept can run.
    for header in ["cuda_runtime.h", "cuda_bf16.h", "mma.h", "crt/host_config.h", "nv/target"] {
        folder.write(&format!("toolkit/include/{header}"), "");
    }
    let said = finish(bench("").env("CUDA_PATH", &toolkit).env("XDG_CACHE_HOME", folder.path("caches")), 1).1;
    assert_says(&said, &["the GPU failed", "ompilation"]);
    finish(&mut bench(""), 0);
    assert_says(&finish(bench("").env("CUDA_PATH", &toolkit), 0).0, &["tuned kernels"]);
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn a_decoded_token_takes_15_launches_for_each_layer_and_about_one_wait() {
    let folder = Folder::new();
    let [short, long] = [10, 30].map(|tokens| {
        let bench = format!("bench --shape tiny --device cuda --repeats 1 --decode 3x{tokens}");
        Events::of(&folder, &mut folder.command(&bench)).0
    });
    // The work is done twice. Beside its two layers a token has seven launches, and the cache grows now and then.
    let for_each_token = |kind| (long.count(kind) - short.count(kind)) as f64 / 40.0;
    assert!((37.0..39.0).contains(&for_each_token(" launch ")), "{}", for_each_token(" launch "));
    assert!((1.0..1.25).contains(&for_each_token(" wait")), "{}", for_each_token(" wait"));
}

#[test]
#[ignore = "needs .ci/with-emulated-gpu"]
fn memory_grows_linearly_with_length_within_the_plan_and_what_cannot_fit_is_refused() {
    let folder = Folder::new();
    folder.write("cubecl.toml", EXACT_ALLOCATIONS);
    let bench = |works: &str| {
        let mut command =
            folder.command(&format!("bench --shape smollm2-135m --device cuda --repeats 1 --format json {works}"));
        command.env("EMULATED_GPU_BLOCKS", "0");
        command
    };
    let printed = [4096, 8192, 16_384].map(|tokens| finish(&mut bench(&format!("--train 1x{tokens}")), 0).0);
    let bytes = |row: usize, key: &str| serde_json::from_str::<Value>(&printed[row]).unwrap()[0][key].as_f64().unwrap();
    let growth = (bytes(2, "gpu_bytes") - bytes(1, "gpu_bytes")) / (bytes(1, "gpu_bytes") - bytes(0, "gpu_bytes"));
    assert!((1.8..2.1).contains(&growth), "{printed:?}");
    assert!((0..3).all(|row| bytes(row, "gpu_bytes") < bytes(row, "estimated_bytes")), "{printed:?}");

    let said = finish(bench("--train 1x16384").env("EMULATED_GPU_MEMORY", "4000000000"), 2).1;
    assert_says(&said, &["need about", "GPU 0 has 4.0 GB"]);
}
