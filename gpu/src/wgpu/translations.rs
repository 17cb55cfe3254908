//! Tests what wgpu would hand to Metal and DX12, as far as can be done without them.

use std::process::Command;

use anyhow::{Result, ensure};
use naga::Module;
use naga::back::{hlsl, msl};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::shader::tests::check_each_kernel;

fn analyse(module: &Module) -> Result<ModuleInfo> {
    Ok(Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(module)?)
}

fn to_hlsl(module: &Module) -> Result<String> {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_0,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), Default::default());
    let mut writer = hlsl::Writer::new(&mut text, &options, &pipeline);
    writer.write(module, &analyse(module)?, None)?.entry_point_names.remove(0)?;
    Ok(text)
}

fn to_metal(module: &Module) -> Result<String> {
    let (index, buffer) = (BoundsCheckPolicy::Restrict, BoundsCheckPolicy::Restrict);
    let options = msl::Options {
        // That of macOS 11, the first on Apple's own GPUs.
        lang_version: (2, 3),
        bounds_check_policies: BoundsCheckPolicies { index, buffer, ..Default::default() },
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (text, mut info) =
        msl::write_string(module, &analyse(module)?, &options, &Default::default())?;
    info.entry_point_names.remove(0)?;
    Ok(text)
}

/// glslang lacks two things of HLSL: constants that a function makes, and arrays cast from zero.
/// The code is never run, so macros and unset arrays will do.
fn for_glslang(line: &str) -> String {
    if let Some((declared, value)) = line.split_once(" = Construct")
        && let Some((_, name)) = declared.rsplit_once(' ')
        && declared.starts_with("static const ")
    {
        return format!("#define {name} Construct{}\n", value.trim_end_matches(';'));
    }
    match line.strip_suffix("])0;").and_then(|rest| rest.rsplit_once('(')) {
        Some((before, array)) if before.trim() == "return" => {
            format!("{}]; return unset;\n", array.replacen('[', " unset[", 1))
        }
        Some((before, _)) => format!("{};\n", before.trim_end_matches([' ', '='])),
        None => format!("{line}\n"),
    }
}

#[test]
fn every_kernel_translates_to_metal_and_hlsl() {
    check_each_kernel(|shader| {
        ensure!(to_metal(&shader.module)?.contains("kernel void"), "Metal has no entry point");
        ensure!(to_hlsl(&shader.module)?.contains("[numthreads(64, 1, 1)]"), "HLSL has none");
        Ok(())
    });
}

/// glslang reads HLSL too. It stands in for DXC, which Debian does not have.
#[test]
#[ignore = "needs glslang"]
fn the_hlsl_of_every_kernel_compiles() {
    check_each_kernel(|shader| {
        let folder = tempfile::tempdir()?;
        let text = String::from_iter(to_hlsl(&shader.module)?.lines().map(for_glslang));
        std::fs::write(folder.path().join("kernel.hlsl"), text)?;
        let mut glslang = Command::new("glslangValidator");
        glslang.args(["-D", "-V", "-Od", "-S", "comp", "-e", "main", "kernel.hlsl"]);
        let output = glslang.current_dir(&folder).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        Ok(())
    });
}
