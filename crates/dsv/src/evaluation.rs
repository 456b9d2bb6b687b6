//! An evaluation as text.

use dsv_train::{AttentionEvaluation, Evaluation, SampleEvaluation};

pub fn text(evaluation: &Evaluation) -> String {
    let (step, loss) = (evaluation.step, evaluation.held_out_loss);
    let mut text = format!("step {step}: held-out loss {loss:.4}");
    if let Some(dense) = evaluation.dense_held_out_loss {
        text += &format!("; with dense attention {dense:.4}");
    }
    text += "\nblock  recall  density  error  skill  pooled skill  worst head's error";
    for (index, block) in evaluation.blocks.iter().enumerate() {
        let worst = block.heads.iter().map(|it| it.error).fold(0.0, f32::max);
        text += &format!("\n{index:5}{}  {worst:18.3}", columns(&block.mean));
    }
    text += &format!("\n mean{}", columns(&evaluation.mean));
    text + &evaluation.samples.as_ref().map(samples).unwrap_or_default()
}

fn columns(of: &AttentionEvaluation) -> String {
    let skill = of.skill.map_or("-".into(), |it| format!("{it:.3}"));
    format!(
        "  {:6.3}  {:7.3}  {:5.3}  {skill:>5}  {:12.3}",
        of.recall, of.density, of.error, of.pooled_skill
    )
}

fn samples(samples: &SampleEvaluation) -> String {
    let mut text = format!(
        "\n\nFréchet distance of {} samples to the held-out clips (not FVD)\n\
         attention     frames    changes  seconds",
        samples.count
    );
    for (name, quality) in [("the run's", Some(samples.own)), ("dense", samples.dense)] {
        if let Some(it) = quality {
            let changes = it.frechet_changes;
            let changes = changes.map_or("-".into(), |it| format!("{it:.1}"));
            let (frames, seconds) = (it.frechet_frames, it.seconds);
            text += &format!("\n{name:9}  {frames:9.1}  {changes:>9}  {seconds:7.2}");
        }
    }
    if let Some(psnr) = samples.psnr {
        text += &format!("\nPSNR between the two: {psnr:.1} dB");
    }
    text
}
