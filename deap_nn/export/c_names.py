"""The identifiers that an exported C file must not define.

The lists are fixed rather than read from this machine's C library, because the file is compiled
and linked elsewhere.
"""

import re

_KEYWORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else
    enum extern false float for goto if inline int linux long main nullptr register restrict return
    short signed sizeof static static_assert struct switch thread_local true typedef typeof
    typeof_unqual union unix unsigned void volatile while i386
"""
ISO_MATH_FUNCTIONS = frozenset(
    """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
    fdim floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2
    logb lrint lround modf nan nearbyint nextafter nexttoward pow remainder remquo rint round
    scalbln scalbn sin sinh sqrt tan tanh tgamma trunc
    """.split()  # noqa: SIM905
)
# From C23, complex.h, POSIX and glibc.
_OTHER_MATH_FUNCTIONS = """
    acospi asinpi atan2pi atanpi canonicalize compoundn cospi drem exp10 exp10m1 exp2m1 finite
    fmaximum fmaximum_mag fmaximum_mag_num fmaximum_num fmaxmag fminimum fminimum_mag
    fminimum_mag_num fminimum_num fminmag fromfp fromfpx gamma getpayload isinf isnan j0 j1 jn llogb
    log10p1 log2p1 logp1 nextdown nextup pow10 pown powr rootn roundeven rsqrt scalb setpayload
    setpayloadsig signbit significand sincos sinpi tanpi totalorder totalordermag ufromfp ufromfpx
    y0 y1 yn cabs cacos cacosh carg casin casinh catan catanh ccos ccosh cexp cimag clog clog10 conj
    cpow cproj creal csin csinh csqrt ctan ctanh fadd fsub fmul fdiv ffma fsqrt dadd dsub
    dmul ddiv dfma dsqrt
"""
# The rest of the ISO C library, and the POSIX functions that compilers predeclare or that programs
# commonly link to. A definition with one of these names would replace the library's at link time.
_LIBRARY_NAMES = """
    double_t float_t fpclassify math_errhandling signgam iscanonical iseqsig isfinite isgreater
    isgreaterequal isless islessequal islessgreater isnormal issignaling issubnormal isunordered
    iszero INFINITY NAN MAXFLOAT NULL errno stdin stdout stderr assert
    abort abs aligned_alloc asctime at_quick_exit atexit atof atoi atol atoll bsearch btowc
    call_once calloc clearerr clock ctime difftime div exit fclose feof ferror fflush fgetc fgetpos
    fgets fopen fputc fputs fread free freopen fseek fsetpos ftell fwrite getc getchar getenv gets
    gmtime imaxabs imaxdiv labs ldiv llabs lldiv localeconv localtime longjmp malloc mblen mbstowcs
    mbtowc memccpy memchr memcmp memcpy memmove mempcpy memset mktime perror putc putchar puts qsort
    quick_exit raise rand realloc remove rename rewind setbuf setjmp setlocale setvbuf signal srand
    strcat strchr strcmp strcoll strcpy strcspn strdup strerror strftime strlen strncat strncmp
    strncpy strndup strnlen strpbrk strrchr strspn strstr strtod strtof strtok strtol strtold
    strtoll strtoul strtoull strxfrm system time timegm timespec_get tmpfile tmpnam ungetc wcstombs
    wctob wctomb wctype feclearexcept fegetenv fegetexceptflag fegetround feholdexcept feraiseexcept
    fesetenv fesetexceptflag fesetround fetestexcept feupdateenv
    accept access alarm alloca basename bcmp bcopy bind brk bzero chdir chmod close connect creat
    daemon dirname dup dup2 err error execl execle execlp execv execve execvp fcntl ffs ffsl ffsll
    fileno fork fstat fsync getline getopt getpid gettext glob index ioctl kill link listen lseek
    mkdir mmap munmap nice open pause pipe poll popen posix_memalign random read recv rindex rmdir
    sbrk select send shutdown sleep socket srandom stat stpcpy stpncpy strcasecmp strfmon
    strncasecmp sync times truncate unlink usleep wait warn write
"""
_MATH_NAMES = "|".join([*ISO_MATH_FUNCTIONS, *_OTHER_MATH_FUNCTIONS.split()])
_RESERVED_NAME = re.compile(
    "|".join(
        [
            *_KEYWORDS.split(),
            *_LIBRARY_NAMES.split(),
            # Each math function has variants for other types, such as sinf, sinl and sinf128.
            rf"({_MATH_NAMES})(f|l|[fd](16|32|64|128)x?)?(_r)?",
            r"v?(f|s|sn|as|d)?w?(printf|scanf)",
            r"isw?(alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit)",
            r"tow?(ascii|lower|upper)",
            # The macro families of math.h, and the identifiers that C reserves for compilers.
            r"(FP|M|MATH)_[A-Z0-9]\w*|HUGE_VAL\w*|_[A-Z_]\w*|_exit|_",
        ]
    )
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def is_available_name(name: object) -> bool:
    """Return whether `name` is an identifier that neither C nor its library uses."""
    if not isinstance(name, str):
        return False
    return bool(_IDENTIFIER.fullmatch(name)) and not _RESERVED_NAME.fullmatch(name)
