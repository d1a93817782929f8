"""Every compiler gives the same description of the same source."""


def types(image):
    (kernel,) = image.kernels
    return [parameter.type for parameter in kernel.parameters]


def layout(ctype):
    return [(field.name, field.offset, field.type.name) for field in ctype.fields]


def test_names_const_and_restrict_are_seen_through_typedefs_and_macros(build):
    (kernel,) = build("""
        typedef const float* __restrict__ Input;
        #define OUT(T) T* __restrict
        extern "C" __global__ void k(const int n, Input x, OUT(double) y, float* const z, long) {}
    """).kernels
    assert kernel.symbol == "k"
    assert str(kernel) == (
        "k(int n, const float* __restrict__ x, double* __restrict__ y, float* z, long)"
    )
    assert [p.type.const for p in kernel.parameters] == [False, True, False, False, False]


def test_scalars_have_their_category_and_size(build):
    image = build("""__global__ void k(bool, signed char, unsigned short, long long,
        unsigned long, float, double, __half, __nv_bfloat16) {}""")
    assert [(t.name, t.category, t.size) for t in types(image)] == [
        ("bool", "bool", 1),
        ("signed char", "int", 1),
        ("unsigned short", "uint", 2),
        ("long long", "int", 8),
        ("unsigned long", "uint", 8),
        ("float", "float", 4),
        ("double", "float", 8),
        ("__half", "float", 2),
        ("__nv_bfloat16", "bfloat", 2),
    ]


def test_an_enum_is_its_underlying_integer(build):
    image = build("""
        namespace ns { enum class Small : signed char { a }; enum Wide : unsigned long { b }; }
        __global__ void k(ns::Small, ns::Wide) {}
    """)
    found = [(t.name, t.category, t.size) for t in types(image)]
    assert found == [("Small", "int", 1), ("Wide", "uint", 8)]


def test_kernels_are_named_as_the_programmer_would(build):
    image = build("""
        namespace ns {
        template <class T, unsigned N> __global__ void scale(T* x) {}
        template __global__ void scale<unsigned long, 3>(unsigned long*);
        template __global__ void scale<const float, 1>(const float*);
        extern "C" __global__ void plain(int a) {}
        static __global__ void local(int b) {}
        }
        namespace { __global__ void hidden(int c) {} }
        __global__ void twice(int d) {}
        __global__ void twice(float e) {}
    """)
    assert sorted(map(str, image.kernels)) == [
        "hidden(int c)",
        "ns::local(int b)",
        "ns::scale<const float, 1>(const float* x)",
        "ns::scale<unsigned long, 3>(unsigned long* x)",
        "plain(int a)",
        "twice(float e)",
        "twice(int d)",
    ]


def test_a_parameter_pack_is_expanded(build):
    image = build("""
        template <class... A> __global__ void k(int n, A... rest) {}
        template __global__ void k(int, float, const int*);
    """)
    assert [t.name for t in types(image)] == ["int", "float", "const int*"]


def test_a_struct_has_its_layout_with_bases_and_unions(build):
    (item,) = types(
        build("""
        struct Base { char tag; double weight; };
        struct alignas(64) Item : Base { int grid[2][3]; union { int i; float f; }; Item* next; };
        __global__ void k(Item item) {}
    """)
    )
    assert (item.category, item.size, item.alignment) == ("struct", 64, 64)
    assert layout(item) == [
        ("tag", 0, "char"),
        ("weight", 8, "double"),
        ("grid", 16, "int[2][3]"),
        ("i", 40, "int"),
        ("f", 40, "float"),
        ("next", 48, "Item*"),
    ]
    grid = item.fields[2].type
    assert (grid.count, grid.element.count, grid.size) == (2, 3, 24)
    assert item.holds_pointers


def test_a_pointee_keeps_its_alignas(build):
    image = build("""
        struct alignas(16) Wide { float a, b, c, d; };
        struct Plain { float a, b, c, d; };
        __global__ void k(const Wide*, Plain*, ga::Tile<Wide>, void*) {}
    """)
    assert [t.element.alignment for t in types(image)] == [16, 4, 16, 1]


def test_vector_types_have_an_element_and_a_count(build):
    image = build("__global__ void k(float4*, uchar2*, dim3*, __half2*) {}")
    vectors = [t.element for t in types(image)]
    assert [(v.element.name, v.count, v.alignment) for v in vectors] == [
        ("float", 4, 16),
        ("unsigned char", 2, 2),
        ("unsigned int", 3, 4),
        ("__half", 2, 4),
    ]


def test_what_cannot_be_checked_is_opaque_but_still_shows_its_pointers(build):
    bits, declared = types(
        build("""
        struct Bits { int low : 3; float* data; };
        __global__ void k(Bits, struct Unknown*) {}
    """)
    )
    assert (bits.category, bits.size, bits.holds_pointers) == ("opaque", 16, True)
    assert (declared.element.category, declared.element.size) == ("opaque", 0)


def test_only_the_librarys_tile_is_a_tile(build):
    ours, vector, theirs = types(
        build("""
        template <class T> struct Tile { unsigned offset, count; };
        __global__ void k(ga::Tile<const float>, ga::Tile<float4>, Tile<float>) {}
    """)
    )
    assert (ours.name, ours.category, ours.size) == ("ga::Tile<const float>", "tile", 8)
    assert (ours.const, ours.element.name) == (True, "float")
    assert (vector.const, vector.element.count) == (False, 4)
    assert theirs.category == "struct"


def test_variables_at_namespace_scope_are_described(build):
    image = build("""
        namespace ns { __constant__ float table[4]; static __device__ short hidden; }
        __device__ unsigned counter;
        __global__ void k() { static int calls; counter += ++calls + ns::hidden++; }
    """)
    assert {v.name: v.type.name for v in image.variables} == {
        "ns::table": "float[4]",
        "ns::hidden": "short",
        "counter": "unsigned int",
    }
