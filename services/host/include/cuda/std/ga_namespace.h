// On the host, cuda::std is the system's standard library.
#pragma once

namespace std {}
namespace cuda::std {
using namespace ::std;
}
