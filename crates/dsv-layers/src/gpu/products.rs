//! Products in a row. cuBLASLt's stream meets CubeCL's once for all of them.

use burn_cubecl::tensor::CubeTensor;

use super::cublaslt::Queue;
use super::product::Product;

/// A result may go into further products at once, but to anything else only after
/// [`flush`](Self::flush) or the drop.
#[derive(Default)]
pub struct Products(Queue);

impl Products {
    pub fn run(&mut self, product: Product) -> CubeTensor {
        self.0.push(&product).unwrap_or_else(|| {
            self.flush();
            product.by_burn()
        })
    }

    pub fn flush(&mut self) {
        self.0.submit();
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.flush();
        }
    }
}
