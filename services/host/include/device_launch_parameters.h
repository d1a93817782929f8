// What a kernel can use of this header is in ga_host.h, which it already has.
