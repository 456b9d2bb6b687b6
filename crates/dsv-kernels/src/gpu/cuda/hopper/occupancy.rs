//! Tells the CUDA compiler that a kernel runs one cube a multiprocessor.
//!
//! Without that second launch bound the compiler cannot know a kernel's registers at entry, and it
//! drops `setmaxnreg`. CubeCL writes only the first bound, so this adds an operation to its IR that
//! prints a macro ahead of the kernel.

use cubecl::ir::prelude::*;
use cubecl::prelude::Scope;
use cubecl_cpp::shared::OpToCPP;
use cubecl_cpp::target::Cuda;

#[pliron_op(name = "dsv.one_cube_per_multiprocessor", format, verifier = "succ")]
struct OneCubeOp;

#[op_interface_impl]
impl OpToCPP<Cuda> for OneCubeOp {
    fn to_cpp(&self, _: &Context) -> String {
        "#undef __launch_bounds__\n#define __launch_bounds__(n) __attribute__((launch_bounds(n, 1)))\n".into()
    }
}

/// Call it from the kernel's body.
pub fn one_cube_per_multiprocessor() {}

/// What `#[cube]` code calls for the function of the same name.
pub mod one_cube_per_multiprocessor {
    use super::*;

    pub fn expand(scope: &Scope) {
        let context = scope.ctx_mut();
        let op = Operation::new(
            context,
            OneCubeOp::get_concrete_op_info(),
            vec![],
            vec![],
            vec![],
            0,
        );
        op.insert_before(context, scope.state().entry_func.get_operation());
    }
}
