#include "actors/native/outcome.h"
namespace ga { void bind_services(nb::module_&) {} }
